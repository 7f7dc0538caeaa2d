"""What the trial does around its steps, as Determined callbacks and reducers."""
