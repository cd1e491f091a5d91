"""Attention on Ascend NPUs, through CANN's fused operator.

`planning` turns a mask into operator calls, in NumPy alone. The rest needs Paddle, and so loads on first use.
"""
