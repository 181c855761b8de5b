"""What all layers stand on: shapes, masks, parameters, options and the checks of data. No layer is defined here."""
