//! The functions of IREE's own modules.

use hal_core::{Result, ensure};

use super::{
    Runtime, buffer, channel, check, command_buffer, device, fence, parameters, queue, view,
};
use crate::vm::{Args, ImportDeclaration, Program, Returned};

pub(super) type Native = fn(&mut Runtime, Args<'_>) -> Result<Returned>;

/// The modules that we provide, with their versions.
const MODULES: [(&str, u32); 3] = [("hal", 7), ("io_parameters", 0), ("check", 0)];

/// Version 6 of `hal` names a kernel by a 32-bit index, which reads like the later 64-bit one.
const EARLIER_CONVENTIONS: [(&str, &str); 2] = [
    ("hal.command_buffer.dispatch", "0rriiiiICiDCiirIID_v"),
    ("hal.command_buffer.dispatch.indirect", "0rriirIICiDCiirIID_v"),
];

pub(super) fn check_versions(program: &Program) -> Result<()> {
    for (name, wanted) in &program.dependencies {
        let Some((_, ours)) = MODULES.iter().find(|(module, _)| module == name) else { continue };
        ensure!(
            wanted <= ours,
            Incompatible,
            "the module needs version {wanted} of `{name}`, and this runtime has {ours}: {}",
            Program::ADVICE
        );
    }
    Ok(())
}

/// The implementation of `import`, if it is one of IREE's.
pub(super) fn native(import: &ImportDeclaration) -> Result<Option<Native>> {
    let ImportDeclaration { name, convention, .. } = import;
    let Some((ours, native)) = find(name) else { return Ok(None) };
    ensure!(
        convention == ours || EARLIER_CONVENTIONS.contains(&(name, convention)),
        Incompatible,
        "the module calls {name:?} as {convention:?}, and this runtime has it as {ours:?}: {}",
        Program::ADVICE
    );
    Ok(Some(native))
}

/// Advice that changes no result.
fn hint(_: &mut Runtime, _: Args<'_>) -> Result<()> {
    Ok(())
}

macro_rules! imports {
    ($($name:literal $convention:literal $function:path,)*) => {
        /// The calling convention and the implementation of the import `name`.
        fn find(name: &str) -> Option<(&'static str, Native)> {
            Some(match name {
                $($name => (
                    concat!("0", $convention),
                    |runtime, args| $function(runtime, args).map(Returned::from),
                ),)*
                _ => return None,
            })
        }
    };
}

// r is a reference, i and I are 32- and 64-bit integers, f a float, v nothing; C…D repeats.
imports! {
    "hal.allocator.allocate" "rIiiI_r" buffer::allocate,
    "hal.allocator.import" "riIiirII_r" buffer::import,
    "hal.allocator.select" "iiICrID_rI" buffer::select,
    "hal.buffer.allocation.discard" "r_i" buffer::is_last_owner,
    "hal.buffer.allocation.is_terminal" "r_i" buffer::is_last_owner,
    "hal.buffer.allocation.preserve" "r_v" hint,
    "hal.buffer.assert" "rrrIii_v" buffer::assert,
    "hal.buffer.length" "r_I" buffer::length,
    "hal.buffer.load" "rIi_i" buffer::load,
    "hal.buffer.store" "irIi_v" buffer::store,
    "hal.buffer.subspan" "rII_r" buffer::subspan,
    "hal.buffer_view.assert" "rriiCID_v" view::assert,
    "hal.buffer_view.buffer" "r_r" view::buffer,
    "hal.buffer_view.create" "rIIiiCID_r" view::create,
    "hal.buffer_view.dim" "ri_I" view::dim,
    "hal.buffer_view.element_type" "r_i" view::element_type,
    "hal.buffer_view.encoding_type" "r_i" view::encoding_type,
    "hal.buffer_view.rank" "r_i" view::rank,
    "hal.buffer_view.trace" "rCrD_v" view::trace,
    "hal.channel.create" "rIIrrii_r" channel::create,
    "hal.channel.rank_and_count" "r_ii" channel::rank_and_count,
    "hal.channel.split" "riiI_r" channel::split,
    "hal.command_buffer.advise_buffer" "rrIIIi_v" hint,
    "hal.command_buffer.begin_debug_group" "rr_v" command_buffer::begin_group,
    "hal.command_buffer.collective" "rriiiirrIIIII_v" command_buffer::collective,
    "hal.command_buffer.copy_buffer" "riirIrIII_v" command_buffer::copy,
    "hal.command_buffer.create" "riiIi_r" command_buffer::create,
    "hal.command_buffer.dispatch" "rrIiiiICiDCiirIID_v" command_buffer::dispatch,
    "hal.command_buffer.dispatch.indirect" "rrIirIICiDCiirIID_v" command_buffer::dispatch_indirect,
    "hal.command_buffer.end_debug_group" "r_v" command_buffer::end_group,
    "hal.command_buffer.execution_barrier" "riiI_v" command_buffer::barrier,
    "hal.command_buffer.fill_buffer" "rrIIiIiI_v" command_buffer::fill,
    "hal.command_buffer.finalize" "r_v" command_buffer::finalize,
    "hal.command_buffer.update_buffer" "rrIrIIiI_v" command_buffer::update,
    "hal.device.allocator" "r_r" device::allocator,
    "hal.device.query.i64" "rrr_iI" device::query,
    "hal.device.queue.alloca" "rIrrIiiII_r" queue::alloca,
    "hal.device.queue.barrier" "rIrrI_v" queue::barrier,
    "hal.device.queue.copy" "rIrrrIrIII_v" queue::copy,
    "hal.device.queue.dealloca" "rIrrrI_v" queue::dealloca,
    "hal.device.queue.execute" "rIrrrI_v" queue::execute,
    "hal.device.queue.execute.indirect" "rIrrrICrIID_v" queue::execute_indirect,
    "hal.device.queue.fill" "rIrrrIIIiI_v" queue::fill,
    "hal.device.queue.flush" "rI_v" hint,
    "hal.device.queue.read" "rIrrrIrIII_v" queue::read,
    "hal.device.queue.update" "rIrrrIrIII_v" queue::update,
    "hal.device.queue.write" "rIrrrIrIII_v" queue::write,
    "hal.devices.count" "v_i" device::count,
    "hal.devices.get" "i_r" device::get,
    "hal.ex.file.from_memory" "rIirIIi_r" queue::file_from_memory,
    "hal.executable.create" "rIrrr_r" device::create_executable,
    "hal.executable.lookup.function" "rr_I" device::find_kernel,
    "hal.fence.await" "iICrD_i" fence::wait,
    "hal.fence.create" "rI_r" fence::create,
    "hal.fence.fail" "ri_v" fence::fail,
    "hal.fence.join" "ICrD_r" fence::join,
    "hal.fence.query" "r_i" fence::query,
    "hal.fence.signal" "r_v" fence::signal,
    "io_parameters.gather" "rIrrrrrrr_v" parameters::gather,
    "io_parameters.load" "rIrrrIiirrr_r" parameters::load,
    "io_parameters.scatter" "rIrrrrrrr_v" parameters::scatter,
    "check.expect_all_true" "rr_v" check::expect_all_true,
    "check.expect_almost_eq" "rrrff_v" check::expect_almost_eq,
    "check.expect_eq" "rrr_v" check::expect_eq,
    "check.expect_false" "i_v" check::expect_false,
    "check.expect_true" "i_v" check::expect_true,
}
