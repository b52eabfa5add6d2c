"""`trtbisect fix`: one fix after another, until the model builds."""
