"""Networks made of equivariant layers. Each is rebuilt by ``type(net)(**net.config)``."""

from affinet.models.compact_cnn import CompactCNN
from affinet.models.equivar_cnn import EquivarCNN
from affinet.models.invar_cnn import InvarCNN
from affinet.models.pde_nets import InvarPDENet, InvarPDEsNet
from affinet.models.plain_cnn import PlainCNN
from affinet.models.polar_cnn import PolarCNN
from affinet.models.pose_field import PoseField
from affinet.models.pose_net import PoseNet
from affinet.models.pose_resnet import PoseResNet
from affinet.models.resnet import ResNet

__all__ = [
    "CompactCNN",
    "EquivarCNN",
    "InvarCNN",
    "InvarPDENet",
    "InvarPDEsNet",
    "PlainCNN",
    "PolarCNN",
    "PoseField",
    "PoseNet",
    "PoseResNet",
    "ResNet",
]
