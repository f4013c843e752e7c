//! Groups as NVTX ranges, for NVIDIA's Nsight tools.
//!
//! Those tools attribute a launch to the ranges that are open on its thread. So this output, unlike
//! the others, is written on the thread of the event.

use std::ffi::CString;

use hal_core::trace::Event;

pub(crate) fn forward(event: &Event<'_>) {
    match event {
        Event::GroupBegin { name, .. } => {
            let name = CString::new(name.replace('\0', "\u{fffd}")).unwrap_or_default();
            nvtx_sys::range_push_ascii(&name);
        }
        Event::GroupEnd => _ = nvtx_sys::range_pop(),
        _ => {}
    }
}
