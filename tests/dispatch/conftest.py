from dispatch.like_a_gpu import offloading  # noqa: F401
