//! The thin layer over the driver: errors, the context, and handles that free themselves.

mod context;
mod error;
mod fault;
mod gpu;
mod graveyard;
pub(crate) mod limits;
mod owned;
mod placement;
mod releases;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use context::Context;
pub(crate) use error::check;

pub(crate) use gpu::Gpu;
pub(crate) use owned::Owned;
pub(crate) use placement::Unassigned;
pub(crate) use releases::Watch;

/// No update under these locks can be cut short by a panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Calls a driver function and turns its code into a `Result`. It needs an `unsafe` block.
macro_rules! call {
    ($api:expr, $function:ident($($argument:expr),* $(,)?)) => {{
        let api: &cuda_driver_sys::Api = $api;
        $crate::driver::check(api, stringify!($function), (api.$function)($($argument),*))
    }};
    // For a function that older drivers lack.
    ($api:expr, $function:ident?($($argument:expr),* $(,)?)) => {{
        let (api, name): (&cuda_driver_sys::Api, _) = ($api, stringify!($function));
        match api.$function {
            Some(function) => $crate::driver::check(api, name, function($($argument),*)),
            None => Err(hal_core::error!(Unsupported, "the CUDA driver lacks {name}: update it")),
        }
    }};
}

/// Like [`call!`], for a function whose first parameter receives the result.
macro_rules! get {
    ($api:expr, $function:ident($($argument:expr),* $(,)?)) => {{
        let mut result = Default::default();
        $crate::driver::call!($api, $function(&raw mut result, $($argument),*)).map(|()| result)
    }};
}

pub(crate) use {call, get};
