"""What install() checks before it changes Paddle."""

import paddle
import pytest

import paddle_flashmask_npu as fm
from paddle_flashmask_npu._core import paddle_compat
from paddle_flashmask_npu._dispatch.operators import plugin_api, registration
from paddle_flashmask_npu._dispatch.operators.signatures import OPERATORS


@pytest.fixture
def registered(monkeypatch):
    """The kernels that a registration would add, which doesn't reach Paddle."""
    kernels = []
    monkeypatch.setattr(plugin_api.PluginApi, "register", lambda _, op, *key: kernels.append((op.name, *key[:2])))
    return kernels


def register_again():
    registration.register_kernels.__wrapped__()


def test_a_second_install_does_nothing(registered):
    fm.install()
    assert registered == []
    assert paddle.get_flags("FLAGS_flash_attn_version") == {"FLAGS_flash_attn_version": 2}
    with pytest.raises(ValueError, match="FLAGS_no_such_flag"):
        paddle.get_flags("FLAGS_no_such_flag")


def test_a_kernel_that_exists_is_kept(registered):
    paddle_compat._kernel_keys.cache_clear()
    register_again()
    assert registered == []
    assert paddle_compat.has_kernel("matmul", "CPU", "float32")
    assert not paddle_compat.has_kernel("flash_attn", "CPU", "float64")


@pytest.mark.parametrize("address", [None, 8, id(None)], ids=["null", "unreadable", "another object"])
def test_tensors_of_another_layout_are_refused(address, registered, monkeypatch):
    monkeypatch.setattr(plugin_api, "dense_tensor_address", lambda _: address)
    with pytest.raises(RuntimeError, match="tensors are laid out in another way"):
        register_again()
    assert registered == []


def test_an_operator_with_other_arguments_is_refused(registered, monkeypatch):
    monkeypatch.setattr(registration, "OPERATORS", (OPERATORS[0]._replace(attributes="fbbbsi"), *OPERATORS[1:]))
    with pytest.raises(RuntimeError, match="flashmask_attention takes other arguments"):
        register_again()
    assert registered == []


def test_without_the_compiled_bridge_it_is_refused(registered, monkeypatch):
    monkeypatch.setattr(registration, "find_spec", lambda _: None)
    with pytest.raises(RuntimeError, match=r"install a C\+\+17 compiler"):
        register_again()
    assert registered == []


def test_the_first_registration_may_happen_while_a_static_graph_is_built(registered, monkeypatch):
    monkeypatch.setattr(registration, "has_kernel", lambda *_: False)
    paddle.enable_static()
    try:
        register_again()
    finally:
        paddle.disable_static()
    assert ("flashmask_attention", "CPU", "float32") in registered
