"""The recipes' data: sources of images and boxes, and a loader that resumes exactly."""

from .digits import Digits, DigitScenes
from .errors import DataError
from .fashion_mnist import FashionMnist
from .files import find_images
from .folder import ImageFolder
from .images import read_image
from .loader import Loader
from .source import Boxed, Labelled, Samples, Source, Splits
from .voc import Voc
from .yolo import Yolo

__all__ = [
    "Boxed",
    "DataError",
    "DigitScenes",
    "Digits",
    "FashionMnist",
    "ImageFolder",
    "Labelled",
    "Loader",
    "Samples",
    "Source",
    "Splits",
    "Voc",
    "Yolo",
    "find_images",
    "read_image",
]
