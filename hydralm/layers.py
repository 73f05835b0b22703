"""The public layers: ordinary modules over [batch, seq, width], with fp32 parameters.

Each computes in its input's dtype. docs/api.md builds a model of them. Importing this module does
not import Megatron.
"""

from hydralm.common.settings import SettingError
from hydralm.model.expert_bank import ExpertBank
from hydralm.model.linear import Linear
from hydralm.model.mixer import CannotDecode, Mixer
from hydralm.model.mixers.attention import Attention, AttentionConfig
from hydralm.model.mixers.m2rnn import M2RNN, M2RNNConfig
from hydralm.model.mixers.mamba3 import Mamba3, Mamba3Config
from hydralm.model.mixers.mlp import MLP, MLPConfig
from hydralm.model.mixers.moe import MoE, MoEConfig
from hydralm.model.norm import Norm
from hydralm.model.registry import register_mixer
from hydralm.model.roles import Role, sections
from hydralm.model.router import Routing
from hydralm.model.streams import StreamsConfig, expand_streams, make_collapse, make_hyper_connection

make_junction = make_hyper_connection  # its name in release 0.1

__all__ = [
    "M2RNN",
    "MLP",
    "Attention",
    "AttentionConfig",
    "CannotDecode",
    "ExpertBank",
    "Linear",
    "M2RNNConfig",
    "MLPConfig",
    "Mamba3",
    "Mamba3Config",
    "Mixer",
    "MoE",
    "MoEConfig",
    "Norm",
    "Role",
    "Routing",
    "SettingError",
    "StreamsConfig",
    "expand_streams",
    "make_collapse",
    "make_hyper_connection",
    "make_junction",
    "register_mixer",
    "sections",
]
