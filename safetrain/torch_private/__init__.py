"""The private APIs of torch that safetrain calls, one file for each subject.

Importing this touches none of them. Each `Feature` is probed on first use. If torch no longer has what it needs, it
is turned off with one warning, or the set-up that cannot be safe without it is refused.

`optim` works without the rest of safetrain, and so calls the foreach and fused kernels itself.
"""

# ruff: noqa: F403
from .autocast import *
from .autograd import *
from .compiler import *
from .ddp import *
from .dispatch import *
from .frames import *
from .fsdp import *
from .modules import *
from .optimizers import *
from .tensors import *
