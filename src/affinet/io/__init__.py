"""Finding, reading and writing images and PDFs. Nothing here imports torch."""
