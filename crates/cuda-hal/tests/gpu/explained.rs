//! What faults, hangs and shortages say of themselves, and what must not stall.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use cuda_hal::{NativeOp, RecordNative};
use hal_core::ErrorKind::{DeadlineExceeded, DeviceLost, ResourceExhausted};
use hal_core::{
    Buffer, Device, Kernel, MemoryKind, QueueOptions, Recorder, Result, Timepoint, args,
};

use super::support::{assert_error, assert_works, basic, fixture, open, open_with, tests};

tests! {
    OwnProcess: fault_in_the_first_kernel,
    OwnProcess: fault_in_a_middle_kernel,
    OwnProcess: fault_in_the_last_kernel,
    OwnProcess: fault_in_a_loops_body,
    OwnProcess: fault_in_a_cubin,
    OwnProcess: fault_in_a_cubin_with_marks_on_all,
    OwnProcess: fault_in_a_native_operation,
    OwnProcess: fault_beside_a_spinning_queue,
    OwnProcess: fault_beside_a_queue_of_short_kernels,
    OwnProcess: fault_that_an_allocation_meets_first,
    OwnProcess: fault_free_when_memory_really_runs_out,
    AnyGpu: a_timeout_names_the_kernel_that_spins,
    AnyGpu: dropping_a_loop_waits_for_no_kernel,
}

/// Past the end of the address space, so that a store there only faults.
const STRAY: u64 = 1 << 58;

/// It spins until its word is not zero, or for ten seconds.
const SPIN: &str = r#".version 7.0 .target sm_52 .address_size 64
.file 1 "spin.cu"
.visible .entry spin(.param .u64 word) {
    .reg .pred waits; .reg .b32 value; .reg .b64 at, end, now;
    .loc 1 12 3
    ld.param.u64 at, [word]; mov.u64 end, %globaltimer; add.u64 end, end, 10000000000;
again:
    ld.volatile.global.u32 value, [at]; mov.u64 now, %globaltimer;
    setp.eq.u32 waits, value, 0; setp.lt.and.u64 waits, now, end, waits;
    @waits bra again;
    ret;
}"#;

struct Rig {
    device: Device,
    step: Kernel,
    write_at: Kernel,
    spin: Kernel,
    data: Buffer,
    released: Buffer,
}

impl Rig {
    fn new(device: &Device) -> Result<Self> {
        Ok(Self {
            device: device.clone(),
            step: basic(device, "step")?,
            write_at: basic(device, "write_at")?,
            spin: device.load(SPIN.as_bytes())?.kernel("spin")?.with_workgroup_size(1)?,
            data: device.allocate(128)?,
            released: device.allocate_in(MemoryKind::Pinned, 4)?,
        })
    }

    fn steps(&self, rec: &mut Recorder, count: usize) -> Result<()> {
        // SAFETY: there is one thread for each word.
        (0..count).try_for_each(|_| unsafe { rec.dispatch(&self.step, 1, args![self.data, 1u32]) })
    }

    fn stray(&self, rec: &mut Recorder) -> Result<()> {
        // SAFETY: it only faults.
        unsafe { rec.dispatch(&self.write_at, 1, args![self.data, STRAY]) }
    }

    /// Sends `middle`, in a group, between so many steps.
    fn send(
        &self,
        [before, after]: [usize; 2],
        middle: impl FnOnce(&mut Recorder) -> Result<()>,
    ) -> Result<Timepoint> {
        let mut rec = self.device.record_reusable().with_label("decode");
        self.steps(&mut rec, before)?;
        rec.push_group("layer 7")?;
        middle(&mut rec)?;
        rec.pop_group()?;
        self.steps(&mut rec, after)?;
        let queue = self.device.queue(1).with_label("serving");
        queue.submit(&rec.finish()?).with_label("request 42").send()
    }

    /// Starts the kernel that spins on queue 0, and returns once it runs.
    fn start_spinning(&self) -> Result<Timepoint> {
        // SAFETY: it reads one word.
        let spinning =
            unsafe { self.device.queue(0).dispatch(&self.spin, 1, args![self.released.read()]) }
                .send()?;
        let says = |_| spinning.wait_timeout(Duration::from_millis(20)).unwrap_err().to_string();
        assert!((0..400).map(says).any(|text| text.contains("\"spin\"")));
        Ok(spinning)
    }

    fn release(&self) -> Result<()> {
        // SAFETY: the kernel only loads the word, whole.
        unsafe { self.released.atomics() }.map(|words| words[0].store(1, Relaxed))
    }

    /// Checks that the fault of `done` says all of `words`, and that a snapshot then has it too.
    fn assert_fault(&self, done: &Timepoint, words: &[&str]) -> String {
        let error = done.wait().unwrap_err();
        let text = error.to_string();
        println!("{text}");
        assert!(text.starts_with("the device faulted"), "{text}");
        assert_error(Some(error), DeviceLost, words);
        assert_eq!(self.device.snapshot().fault.as_ref(), Some(&text));
        text
    }
}

const SENT: &str = r#"of submission 1 "request 42" (command buffer "decode") on queue 1 "serving""#;

fn assert_named(device: &Device, steps: [usize; 2]) -> Result<()> {
    let rig = Rig::new(device)?;
    let words = format!(r#"it was in kernel "write_at" in group "layer 7", {SENT}"#);
    rig.assert_fault(&rig.send(steps, |rec| rig.stray(rec))?, &[&words]);
    Ok(())
}

fn fault_in_the_first_kernel(device: &Device) -> Result<()> {
    assert_named(device, [0, 150])
}

fn fault_in_a_middle_kernel(device: &Device) -> Result<()> {
    assert_named(device, [97, 53])
}

fn fault_in_the_last_kernel(device: &Device) -> Result<()> {
    assert_named(device, [150, 0])
}

fn fault_in_a_loops_body(device: &Device) -> Result<()> {
    let (rig, yes) = (Rig::new(device)?, device.upload(&[1u32])?);
    let done = rig.send([5, 5], |rec| {
        rec.repeat_while(&yes, 3, |turn| {
            rig.steps(turn, 3).and(rig.stray(turn)).and(rig.steps(turn, 3))
        })
    })?;
    rig.assert_fault(&done, &[r#"it was in kernel "write_at""#, SENT]);
    Ok(())
}

fn in_a_cubin(device: &Device, place: &str) -> Result<()> {
    let rig = Rig::new(device)?;
    let kernel =
        device.load(fixture!("demanding.fatbin"))?.kernel("can_malloc")?.with_workgroup_size(1)?;
    // SAFETY: it only faults.
    let done = rig.send([50, 50], |rec| unsafe {
        rec.dispatch(&kernel, 1, args![0u64, STRAY, hal_core::uses(&rig.data)])
    })?;
    rig.assert_fault(
        &done,
        &[&format!(r#"it was in {place}kernel "can_malloc" in group "layer 7", {SENT}"#)],
    );
    Ok(())
}

fn fault_in_a_cubin(device: &Device) -> Result<()> {
    in_a_cubin(device, "kernel \"step\" or ")
}

fn fault_in_a_cubin_with_marks_on_all(_: &Device) -> Result<()> {
    in_a_cubin(&open_with("faults=name")?, "")
}

fn fault_in_a_native_operation(device: &Device) -> Result<()> {
    let rig = Rig::new(device)?;
    let op = NativeOp::replayed(rig.write_at.clone(), |kernel, call| {
        let (mut address, mut index) = (call.operands()[0].address, STRAY);
        let mut arguments = [(&raw mut address).cast(), (&raw mut index).cast()];
        let (function, launch) =
            (cuda_hal::raw_function(kernel)?, call.context().api().cuLaunchKernel);
        // SAFETY: it only faults.
        let code = unsafe {
            launch(
                function,
                1,
                1,
                1,
                1,
                1,
                1,
                0,
                call.stream(),
                arguments.as_mut_ptr(),
                std::ptr::null_mut(),
            )
        };
        call.context().check("cuLaunchKernel", code)
    });
    // SAFETY: as above.
    let done = rig.send([50, 50], |rec| unsafe { rec.native("gemm", &[rig.data.write()], op) })?;
    rig.assert_fault(&done, &[&format!(r#"or operation "gemm" in group "layer 7", {SENT}"#)]);
    Ok(())
}

fn fault_beside_a_spinning_queue(device: &Device) -> Result<()> {
    let rig = Rig::new(device)?;
    rig.start_spinning()?;
    let done = rig.send([50, 50], |rec| rig.stray(rec))?;
    let text = rig.assert_fault(&done, &[SENT]);
    assert!(text.find("\"write_at\"").unwrap() < text.find("\"spin\" at spin.cu:12").unwrap());
    Ok(())
}

/// The store is to an unmapped page. If other processes share the GPU, the driver may report one to
/// [`STRAY`] only after the submission has ended: see docs/operating.md.
fn fault_beside_a_queue_of_short_kernels(device: &Device) -> Result<()> {
    let (rig, other, yes) = (Rig::new(device)?, Rig::new(device)?, device.upload(&[1u32])?);
    let mut rec = device.record_reusable();
    rec.repeat_while(&yes, 10_000, |turn| other.steps(turn, 200))?;
    let busy = device.queue(0).submit(&rec.finish()?).send()?;
    assert!(busy.wait_timeout(Duration::from_millis(30)).is_err());
    // SAFETY: the first pages are never mapped, so it only faults.
    let done = rig.send([50, 50], |rec| unsafe {
        rec.dispatch(&rig.write_at, 1, args![0u64, 1024u64, hal_core::uses(&rig.data)])
    })?;
    rig.assert_fault(&done, &["\"write_at\"", SENT]);
    Ok(())
}

fn fault_that_an_allocation_meets_first(device: &Device) -> Result<()> {
    let (rig, other) = (Rig::new(device)?, open()?);
    let done = rig.send([1, 1], |rec| rig.stray(rec))?;
    let allocate = |pages: usize| {
        other.allocate_uninit_in(MemoryKind::Managed, pages << 12).and_then(|_| other.trim())
    };
    let met = (1..100_000).find_map(|turn| allocate(1 + turn % 64).err());
    assert_eq!(
        met.map(|error| error.to_string()),
        Some(rig.assert_fault(&done, &["\"write_at\"", SENT]))
    );
    Ok(())
}

/// It takes all of the GPU's memory, so it runs alone.
fn fault_free_when_memory_really_runs_out(device: &Device) -> Result<()> {
    let _weights = device.allocate_uninit(1 << 30)?.with_label("weights");
    let mut pages = Vec::new();
    let error = (0..1000).find_map(|_| {
        device.allocate_uninit(2 << 30).map(|it| pages.push(it.with_label("cache"))).err()
    });
    println!("{}", error.as_ref().expect("memory runs out"));
    let cache =
        format!("(\"cache\" {}.0 GiB in {}, \"weights\" 1.0 GiB)", 2 * pages.len(), pages.len());
    assert_error(error, ResourceExhausted, &[&cache, "other processes hold", "is free"]);
    pages.clear();
    assert_works(device)
}

fn a_timeout_names_the_kernel_that_spins(device: &Device) -> Result<()> {
    let rig = Rig::new(device)?;
    // SAFETY: it reads one word.
    let spin = |rec: &mut Recorder| unsafe {
        rec.dispatch(&rig.spin, 1, args![rig.released.read(), hal_core::uses(&rig.data)])
    };
    rig.send([20, 20], spin)?;
    let behind = device.queue(2).copy(&rig.data, &device.allocate_uninit(128)?).send()?;
    let words = r#"(copy) on queue 2 waits for submission 1 "request 42" (command buffer "decode") on queue 1 "serving", which has been running kernel "spin" at spin.cu:12 in group "layer 7" for"#;
    let mut errors = (0..40).map(|_| behind.wait_timeout(Duration::from_millis(200)).unwrap_err());
    let error = errors.find(|error| error.to_string().contains(words));
    let snapshot = device.snapshot();
    rig.release()?;
    println!(
        "{}\n{snapshot}",
        error.as_ref().map_or("no error had the words".into(), ToString::to_string)
    );
    assert_error(error, DeadlineExceeded, &[words]);
    behind.wait()
}

fn dropping_a_loop_waits_for_no_kernel(device: &Device) -> Result<()> {
    let (rig, yes) = (Rig::new(device)?, device.upload(&[1u32])?);
    let queue = device.new_queue(QueueOptions::new())?;
    let spinning = rig.start_spinning()?;
    let start = Instant::now();
    // More than may wait to be destroyed, so that the host decides the last ones.
    for _ in 0..300 {
        let mut rec = device.record();
        rec.repeat_while(&yes, 1, |turn| rig.steps(turn, 1))?;
        queue.submit(&rec.finish()?).send()?.wait()?;
    }
    assert!(spinning.query().is_pending(), "it waited for the kernel: {:?}", start.elapsed());
    rig.release()?;
    spinning.wait()
}
