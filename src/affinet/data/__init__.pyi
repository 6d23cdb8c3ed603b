# These are `__all__`.
from .folder import ImageFolder as ImageFolder
from .sample import sample_digits as sample_digits
from .text.pages import render_page as render_page
