"""Records what a few work-groups of any OpenCL kernel touch, by running a copy that has probes in it."""
