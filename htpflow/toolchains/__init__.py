"""The only code that knows a vendor's tool.

An Action's key covers the `__init__` files above its module, so these import nothing.
"""
