//! The engine of rlrs. It knows nothing of Python.

pub mod returns;
