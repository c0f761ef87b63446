//! Rows apart from any table: their element types, their structure, and their form going in and out.

mod dtype;
mod flat;
pub(crate) mod skeleton;
mod value;

pub use dtype::{DType, Number};
pub use flat::{BadItem, Flat, MAX_BATCH, MAX_ROW_BYTES};
pub use skeleton::{Container, Key, Kind, MAX_DEPTH, Path};
pub(crate) use value::shape;
pub use value::{Array, Value};
