"""Mathematics that is written once and traced for both back ends: activations, losses, updates and cells."""
