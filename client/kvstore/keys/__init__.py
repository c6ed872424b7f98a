"""The keys of a scope, and the operations of the core that each call on them becomes."""
