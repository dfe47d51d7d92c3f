"""What GPUs, links and models are: profiles, shapes and the ceilings that follow from them."""
