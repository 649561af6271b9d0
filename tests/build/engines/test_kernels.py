import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
if not torch.cuda.is_available():
    pytest.skip("needs a CUDA device", allow_module_level=True)
pytest.importorskip("triton")

from mircaps_build.engines import YesNo  # noqa: E402
from mircaps_build.engines.local.kernels import KernelOperations  # noqa: E402
from mircaps_build.engines.local.operations import Operations, Shape, TreeSlice  # noqa: E402
from mircaps_build.engines.local.tree import Row, Tree  # noqa: E402

INTERNVL_14B = Shape(layers=2, heads=40, key_heads=8, head_size=128, epsilon=1e-6)
QWEN_7B = Shape(layers=2, heads=28, key_heads=4, head_size=128, epsilon=1e-6)
SMOLVLM = Shape(layers=2, heads=9, key_heads=3, head_size=64, epsilon=1e-5)


def one_step(kind, shape, dtype):
    """Everything that a step computes or stores, for a new image and two that are partly read."""
    torch.manual_seed(0)

    def random(*size):
        return torch.randn(size, device="cuda").bfloat16().to(dtype)

    segments = []
    for prefix, read in [(261, 0), (70, 70), (775, 800)]:
        tree = Tree(list(range(prefix)))
        tree.plant([Row(index, YesNo(""), [1, 2, index % 2, index, *range(9)]) for index in range(7)])
        cache = random(shape.layers, 2, shape.key_heads, 1024, shape.head_size)
        segments.append(TreeSlice(cache, tree.table, read, tree.length))
    count, turned = sum(each.end - each.start for each in segments), shape.heads + shape.key_heads
    angles = random(count, shape.head_size // 2).repeat(1, 2)
    operations = kind(shape, segments, angles.cos(), angles.sin())
    stream, qkv = random(count, 5120), random(count, (turned + shape.key_heads) * shape.head_size)
    return [
        operations.attend(1, qkv, random(turned, shape.head_size) if shape is INTERNVL_14B else None),
        operations.add_and_norm(stream, random(count, 5120), random(5120)),
        operations.gate(random(count, 3000)),
        stream,
        *(segment.cache for segment in segments),
    ]


@pytest.mark.parametrize("shape", [INTERNVL_14B, QWEN_7B, SMOLVLM])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.float16, 2e-3), (torch.bfloat16, 1.5e-2)])
def test_the_kernels_agree_with_plain_pytorch_in_32_bits(shape, dtype, error):
    expected = one_step(Operations, shape, torch.float32)

    for got, wanted in zip(one_step(KernelOperations, shape, dtype), expected, strict=True):
        assert (got.float() - wanted).norm() / wanted.norm() < error
