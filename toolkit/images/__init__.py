"""Reading, writing and comparing images and video, and figures."""

from toolkit.images.figures import false_color, save_panels, to_bytes
from toolkit.images.files import (
    IMAGE_SUFFIXES,
    list_images,
    natural_order,
    read_header,
    read_integer_map,
    read_rgb,
    write_image,
)
from toolkit.images.quality import psnr, ssim
from toolkit.images.video import VIDEO_SUFFIXES, read_video, write_video
from toolkit.images.views import ViewSettings, random_view

__all__ = [
    "IMAGE_SUFFIXES",
    "VIDEO_SUFFIXES",
    "ViewSettings",
    "false_color",
    "list_images",
    "natural_order",
    "psnr",
    "random_view",
    "read_header",
    "read_integer_map",
    "read_rgb",
    "read_video",
    "save_panels",
    "ssim",
    "to_bytes",
    "write_image",
    "write_video",
]
