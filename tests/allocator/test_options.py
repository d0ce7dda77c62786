from aimdo.allocator import options


def test_the_users_options_are_sent_again_with_the_hooks(caplog):
    text = " max_split_size_mb : 128,roundup_power2_divisions:[256:1,>:4], expandable_segments:True,"
    assert options.for_hook(text) == (
        "max_split_size_mb:128,roundup_power2_divisions:[256:1,>:4],expandable_segments:False,"
        "release_lock_on_cudamalloc:True"
    )
    assert len(caplog.records) == 1
    assert options.for_hook("") == "release_lock_on_cudamalloc:True"


def test_the_async_backend_is_dropped_and_nothing_else(caplog):
    environment = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync,max_split_size_mb:64", "HOME": "/"}
    options.drop_async_backend(environment)
    assert environment == {"PYTORCH_CUDA_ALLOC_CONF": "backend:native,max_split_size_mb:64", "HOME": "/"}
    assert len(caplog.records) == 1
    options.drop_any_backend(environment)
    assert environment == {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64", "HOME": "/"}
