# These are `__all__`.
from . import canonical as canonical
from . import data as data
from . import models as models
from . import nn as nn
from . import testing as testing
from .canonical.base import BaseCanonicalizer as BaseCanonicalizer
from .canonical.limits import Limits as Limits
from .canonical.proposal import Reason as Reason
from .canonical.view import View as View
from .errors import AffinetError as AffinetError
from .errors import CheckpointError as CheckpointError
from .geometry.fields import FieldType as FieldType
from .geometry.groups import GROUPS as GROUPS
from .geometry.groups import Group as Group
from .geometry.poses import PoseRanges as PoseRanges
from .geometry.transform import Transform as Transform
from .io.reading import BrokenImage as BrokenImage
from .models.convert import convert as convert
from .nn.equivar_layer import EquivarLayer as EquivarLayer
from .nn.invar_layer import InvarLayer as InvarLayer
from .objects.canonicalizer import Canonicalizer as Canonicalizer
from .pages.fit import fit_text as fit_text
from .parts.fit import fit_reference as fit_reference
from .pictures import read_image as read_image
from .tasks.evaluate import evaluate as evaluate
from .tasks.export import export as export
from .tasks.fit import fit as fit
from .tasks.straighten import straighten as straighten
from .tasks.straightening.results import Failure as Failure
from .tasks.straightening.results import PageResult as PageResult
from .training.optimizer import MuonAdamW as MuonAdamW
from .wrapping.upright import Upright as Upright
from .wrapping.wrapper import Canonicalized as Canonicalized
from .zoo.loading import load as load

__version__: str
