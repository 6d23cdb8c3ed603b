from ..pages.rendering.pages import render_page as render_page
from .folder import ImageFolder as ImageFolder
from .sample import sample_digits as sample_digits
