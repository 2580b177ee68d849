"""What a kernel should give: inputs that show faults, the numpy reference, and tolerances."""
