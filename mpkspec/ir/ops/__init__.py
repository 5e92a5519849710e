"""The ops that a spec can name. Each checks its settings and says what expression it stands for."""

from mpkspec.ir.ops.attention import Attention
from mpkspec.ir.ops.base import Op
from mpkspec.ir.ops.embed import Embed
from mpkspec.ir.ops.linear import Linear
from mpkspec.ir.ops.rms_norm import RmsNorm
from mpkspec.ir.ops.rope import Rope

OPS: dict[str, type[Op]] = {
    "embed": Embed,
    "rms_norm": RmsNorm,
    "linear": Linear,
    "rope": Rope,
    "attention": Attention,
}
