"""The time loop that runs every recurrent cell, forwards and backwards."""
