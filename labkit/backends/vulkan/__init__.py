"""WGSL, run on Vulkan through wgpu."""
