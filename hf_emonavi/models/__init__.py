"""Loading models and adapters, and combining them."""
