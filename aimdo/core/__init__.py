"""The state of a device: page tables, the budget, eviction and the lock. It knows no model, tensor or client."""
