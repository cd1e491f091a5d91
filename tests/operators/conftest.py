import paddle
import pytest

import paddle_flashmask_npu as fm


@pytest.fixture(autouse=True)
def installed():
    fm.install()


@pytest.fixture
def version_3():
    """Make Paddle's functions call the operators of its kernel version 3."""
    if not hasattr(paddle._C_ops, "flashmask_attention_v2"):
        pytest.skip("this Paddle has only version 2")
    paddle.set_flags({"FLAGS_flash_attn_version": 3})
    yield
    paddle.set_flags({"FLAGS_flash_attn_version": 2})
