//! The private module `rlrs._core`.

mod build;
mod capture;
mod choice;
mod codec;
mod consume;
mod dlpack;
mod errors;
mod flatten;
mod grid;
mod hindsight;
mod options;
mod owners;
mod port;
mod returns;
mod selector;
mod table;
mod views;

use pyo3::prelude::*;

#[pymodule]
fn _core(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = module.py();
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("FILE_NAME", rlrs_core::FILE_NAME)?;
    module.add("MAX_BATCH", rlrs_core::row::MAX_BATCH)?;
    module.add("MAX_USES", rlrs_core::MAX_USES)?;
    module.add("QueueFull", py.get_type::<errors::QueueFull>())?;
    module.add("DamagedTableError", py.get_type::<errors::DamagedTableError>())?;
    module.add("NothingToSampleError", py.get_type::<errors::NothingToSampleError>())?;
    module.add("NeedsRows", py.get_type::<errors::NeedsRows>())?;
    module.add("OnDevice", py.get_type::<errors::OnDevice>())?;
    module.add_class::<capture::Guards>()?;
    module.add_class::<capture::Program>()?;
    module.add_class::<capture::Tape>()?;
    module.add_class::<choice::Choice>()?;
    module.add_class::<codec::Codec>()?;
    module.add_class::<consume::Claim>()?;
    module.add_class::<consume::Cutoff>()?;
    module.add_class::<grid::Grid>()?;
    module.add_class::<port::Port>()?;
    module.add_class::<selector::Selector>()?;
    module.add_class::<table::Lease>()?;
    module.add_class::<table::Table>()?;
    module.add_function(wrap_pyfunction!(capture::layouts, module)?)?;
    module.add_function(wrap_pyfunction!(port::require_rows, module)?)?;
    module.add_function(wrap_pyfunction!(table::memory_file, module)?)?;
    module.add_function(wrap_pyfunction!(returns::estimate, module)?)?;
    Ok(())
}
