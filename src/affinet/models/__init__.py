"""Networks made of equivariant layers. Each is rebuilt by ``type(net)(**net.config)``."""

from affinet.models.invar_cnn import InvarCNN
from affinet.models.pde_nets import InvarPDENet, InvarPDEsNet
from affinet.models.resnet import ResNet

__all__ = ["InvarCNN", "InvarPDENet", "InvarPDEsNet", "ResNet"]
