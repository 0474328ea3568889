"""HTTP in, plain values out. Each dialect has a module here, and `table` lists them."""
