"""Reading, writing, augmenting and comparing images, and sheets of them."""

from toolkit.images.figures import save_panels
from toolkit.images.files import list_images, read_rgb, write_image
from toolkit.images.quality import psnr, ssim
from toolkit.images.views import ViewSettings, random_view

__all__ = ["ViewSettings", "list_images", "psnr", "random_view", "read_rgb", "save_panels", "ssim", "write_image"]
