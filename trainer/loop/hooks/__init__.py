"""The callbacks that meshfit itself runs."""
