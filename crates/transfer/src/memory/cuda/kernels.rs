//! The kernels, which the driver compiles from their PTX and caches on disk.

use std::{ffi::CStr, io, ptr::null_mut};

use cudarc::driver::sys as driver;
use kvferry_codecs::gpu::{BLOCKS_PTX, CALIBRATED_MODULES};

use super::check;

const MODULES: [(&str, &[&CStr]); 3] = [
    (concat!(include_str!("copy.ptx"), "\0"), &[c"copy"]),
    (concat!(include_str!("sums.ptx"), "\0"), &[c"sum", c"pack"]),
    (BLOCKS_PTX, &[c"encode", c"decode"]),
];

/// They are loaded and dropped with their device entered.
#[derive(Debug, Default)]
pub(super) struct Kernels {
    modules: Vec<usize>,
    functions: Vec<(&'static CStr, usize)>,
}

impl Kernels {
    pub fn load() -> io::Result<Self> {
        let action = "load its kernels, which need driver 525 and compute capability 7.0";
        let (mut kernels, mut module, mut function) = (Self::default(), null_mut(), null_mut());
        for (ptx, names) in MODULES.into_iter().chain(CALIBRATED_MODULES) {
            // SAFETY: the text is terminated, and the call writes its handle.
            check(action, unsafe { driver::cuModuleLoadData(&mut module, ptx.as_ptr().cast()) })?;
            kernels.modules.push(module as usize);
            for &name in names {
                // SAFETY: likewise.
                check(action, unsafe {
                    driver::cuModuleGetFunction(&mut function, module, name.as_ptr())
                })?;
                kernels.functions.push((name, function as usize));
            }
        }
        Ok(kernels)
    }

    pub fn function(&self, name: &CStr) -> driver::CUfunction {
        self.functions.iter().find(|it| it.0 == name).expect("every kernel is listed").1 as _
    }
}

impl Drop for Kernels {
    fn drop(&mut self) {
        for &module in &self.modules {
            // SAFETY: each channel holds the kernels, and is idle when it is dropped.
            unsafe { driver::cuModuleUnload(module as _) };
        }
    }
}
