"""The stand-alone operators against Liger-Kernel and a plain copy."""
