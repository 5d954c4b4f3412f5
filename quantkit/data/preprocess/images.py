"""Images, prepared as the model's own processor prepares them."""

from __future__ import annotations

import base64
import io
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from quantkit.architectures.registry import model_type_of
from quantkit.base.errors import InputError, brief, check_choice, check_count
from quantkit.data.preprocess.vocabularies import optional_json, processor_settings
from quantkit.data.readers.image_files import Size, decode_resized
from quantkit.data.samples import Inputs

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")

_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # by Pillow's numbers
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CLIP_MEAN, _CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_LONGEST_SIDE = 4096
_THUMBNAIL_SIDE = 96


def read_image(path: Path) -> Path:
    """Defer decoding to the processor, which can decode at a reduced size."""
    return path


@dataclass(frozen=True)
class ImageProcessor:
    """Resizes, crops and normalizes an image. The defaults are torchvision's for ImageNet."""

    resize: int | tuple[int, int] | None = 256  # the shorter side, or height and width
    crop: tuple[int, int] | None = (224, 224)
    resample: int = _FILTERS.index("bilinear")
    rescale: float = 1 / 255
    mean: tuple[float, ...] = _IMAGENET_MEAN
    std: tuple[float, ...] = _IMAGENET_STD
    channels: int = 3
    round_crop: bool = True  # torchvision rounds an odd margin to even, and transformers rounds it down
    longest_edge: int | None = None  # a limit on the longer side, where `resize` is the shorter one

    @property
    def has_fixed_size(self) -> bool:
        return self.crop is not None or isinstance(self.resize, tuple)

    def __call__(self, source: Image | Path, where: object) -> Inputs:
        mode = "RGB" if self.channels == 3 else "L"
        if isinstance(source, Path):
            image = decode_resized(source, mode, self._resized, self.resample)
        else:
            image = source.convert(mode).resize(self._resized(source.size), self.resample)
        if self.crop is not None:
            margins = (image.height - self.crop[0], image.width - self.crop[1])
            top, left = (round(margin / 2) if self.round_crop else margin // 2 for margin in margins)
            image = image.crop((left, top, left + self.crop[1], top + self.crop[0]))
        pixels = (np.atleast_3d(np.asarray(image)) * self.rescale).astype(np.float32)
        pixels = (pixels - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)
        return {"pixel_values": np.ascontiguousarray(pixels.transpose(2, 0, 1))}

    def thumbnail(self, pixels: np.ndarray) -> str | None:
        """A data URL of a small JPEG of these preprocessed pixels."""
        from PIL import Image

        if pixels.ndim != 3 or len(pixels) != self.channels or not self.rescale:
            return None
        levels = (pixels.transpose(1, 2, 0) * np.array(self.std) + np.array(self.mean)) / self.rescale
        levels = np.broadcast_to(levels.clip(0, 255).round(), (*levels.shape[:2], 3))
        image, file = Image.fromarray(levels.astype(np.uint8)), io.BytesIO()
        image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        image.save(file, "JPEG", quality=80)
        return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()

    def _resized(self, size: Size) -> Size:
        if isinstance(self.resize, int):
            exact = min(self.resize, (self.longest_edge or math.inf) * min(size) / max(size))
            shorter = max(round(exact), 1)
            longer = max(size) if shorter == min(size) else int(exact * max(size) / min(size))
            return (shorter, longer) if size[0] <= size[1] else (longer, shorter)
        return size if self.resize is None else (self.resize[1], self.resize[0])


def load_image_processor(folder: Path) -> ImageProcessor:
    config = optional_json(folder / "config.json")
    settings, path = processor_settings(folder, "image_processor")
    model_type = model_type_of(config)
    if isinstance(config.get("pretrained_cfg"), dict):
        path = folder / "config.json"
        processor = _from_timm(config["pretrained_cfg"], path)
    elif path.is_file() or (model_type and not model_type.imagenet_preprocessing):
        processor = _from_transformers(settings, config, model_type.image_processor_class if model_type else "", path)
    else:
        processor = ImageProcessor()
    check_choice(f"{path}: the number of channels", processor.channels, (1, 3))
    if not {len(processor.mean), len(processor.std)} <= {1, processor.channels} or min(processor.std) < 1e-6:
        raise InputError(f"{path}: needs a mean and a positive deviation for each of {processor.channels} channels.")
    return processor


def _from_timm(settings: dict[str, Any], path: Path) -> ImageProcessor:
    shape = settings.get("input_size", [3, 224, 224])
    if not isinstance(shape, list) or len(shape) != 3:
        raise InputError(f"{path}: input_size must be [channels, height, width], not {brief(shape)}.")
    crop = _size(shape[1:], path)
    mode, interpolation = settings.get("crop_mode", "center"), settings.get("interpolation", "bicubic")
    check_choice(f"{path}: crop_mode", mode, ("center", "squash"))
    check_choice(f"{path}: interpolation", interpolation, _FILTERS)
    height, width = (int(side / _crop_pct(settings, path)) for side in crop)
    if mode == "center" and height != width:
        raise InputError(f"{path}: an input_size that is not square is not supported. Give the pixels as an .npz file.")
    return ImageProcessor(
        resize=height if mode == "center" else (height, width),
        crop=crop,
        resample=_FILTERS.index(interpolation),
        mean=_numbers(settings, "mean", _IMAGENET_MEAN, path),
        std=_numbers(settings, "std", _IMAGENET_STD, path),
        channels=shape[0],
    )


def _from_transformers(
    settings: dict[str, Any], config: dict[str, Any], default_class: str, path: Path
) -> ImageProcessor:
    settings = {key: value for key, value in settings.items() if value is not None}
    kind = str(settings.get("image_processor_type") or settings.get("feature_extractor_type") or default_class).lower()
    convnext, like_clip = kind.startswith("convnext"), kind.startswith(("bit", "clip"))
    if like_clip:
        settings = {"do_center_crop": True, "size": 224, "image_mean": _CLIP_MEAN, "image_std": _CLIP_STD, **settings}
    size = settings.get("size", 384 if convnext else 256 if "deit" in kind else config.get("image_size", 224))
    resize: int | tuple[int, int]
    crop = _size(settings.get("crop_size", 224), path) if settings.get("do_center_crop", "deit" in kind) else None
    if isinstance(size, dict) and "shortest_edge" in size:
        resize = _size(size["shortest_edge"], path)[0]
    else:
        shortest = isinstance(size, int) and (convnext or like_clip)
        resize = _size(size, path)[0] if shortest else _size(size, path)
    if convnext and isinstance(resize, int):  # This class crops below 384 pixels, and squashes otherwise.
        crop = (resize, resize) if settings.get("do_resize", True) else None
        resize = int(resize / _crop_pct(settings, path)) if resize < 384 else (resize, resize)
    default_filter = "bicubic" if convnext or like_clip or kind.startswith(("deit", "siglip")) else "bilinear"
    processor = ImageProcessor(
        resize=resize if settings.get("do_resize", True) else None,
        crop=crop,
        resample=check_count(f"{path}: resample", settings.get("resample", _FILTERS.index(default_filter)), 0, 5),
        rescale=_numbers(settings, "rescale_factor", (1 / 255,), path)[0] if settings.get("do_rescale", True) else 1.0,
        mean=_numbers(settings, "image_mean", (0.5,), path),
        std=_numbers(settings, "image_std", (0.5,), path),
        channels=config.get("num_channels", 3),
        round_crop=False,
        longest_edge=_size(size["longest_edge"], path)[0]
        if isinstance(size, dict) and size.get("longest_edge")
        else None,
    )
    processor = processor if settings.get("do_normalize", True) else replace(processor, mean=(0.0,), std=(1.0,))
    if kind.startswith("efficientnet"):  # This class may subtract 1 after rescaling, and divide by the deviation twice.
        offset = settings.get("do_rescale", True) and settings.get("rescale_offset", False)
        again = _numbers(settings, "image_std", (0.5,), path) if settings.get("include_top", True) else (1.0,)
        std = tuple(np.multiply(processor.std, again).tolist())
        return replace(processor, mean=tuple(mean + offset for mean in processor.mean), std=std)
    return processor


def _size(value: object, path: Path) -> tuple[int, int]:
    if isinstance(value, dict):
        value = [value.get("height"), value.get("width")]
    height, width = value if isinstance(value, list) and len(value) == 2 else (value, value)
    what = f"{path}: an image's side"
    return check_count(what, height, high=_LONGEST_SIDE), check_count(what, width, high=_LONGEST_SIDE)


def _numbers(settings: dict[str, Any], key: str, default: tuple[float, ...], path: Path) -> tuple[float, ...]:
    value = settings.get(key, default)
    values = value if isinstance(value, list | tuple) else [value]
    if not values or not all(isinstance(item, int | float) and abs(item) < 1e6 for item in values):
        raise InputError(f"{path}: {key} must be a number or a list of them, not {brief(value)}.")
    return tuple(map(float, values))


def _crop_pct(settings: dict[str, Any], path: Path) -> float:
    share = _numbers(settings, "crop_pct", (0.875,), path)[0]
    if not 0.1 <= share <= 2:
        raise InputError(f"{path}: crop_pct must be between 0.1 and 2, not {share}.")
    return share
