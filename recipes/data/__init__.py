"""The recipes' data: sources of images and boxes, and a loader that resumes exactly."""

from .detection.voc import Voc
from .detection.yolo import Yolo
from .digits import Digits, DigitScenes
from .errors import DataError
from .fashion_mnist import FashionMnist
from .files import find_images
from .folder import ImageFolder
from .images import read_image
from .loader import Loader
from .source import Boxed, Labelled, Samples, Source, Splits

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
