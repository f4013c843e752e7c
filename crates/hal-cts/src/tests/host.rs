//! Queue operations that run on the host: calls, uploads and files.

use std::fs::{self, File};
use std::sync::{Arc, Mutex, mpsc};

use hal_core::ErrorKind::{Aborted, Cancelled, Io, OutOfRange};
use hal_core::{Semaphore, Timepoint};

use crate::context::{
    Cx, Outcome, assert_holds, assert_pending, assert_refused, difference, injected, random_bytes,
};

tests! {
    once: [
        calls_take_their_turn_on_the_queue,
        a_call_may_signal_after_it_returns,
        a_call_may_signal_before_it_returns,
        a_call_that_goes_wrong_fails_every_signal,
        a_queued_upload_takes_its_turn,
        files_are_read_and_written_whole_and_in_part,
        a_file_that_is_short_or_read_only_fails_the_transfer,
    ],
    each_style: [a_call_sees_the_work_before_it],
}

fn calls_take_their_turn_on_the_queue(cx: &Cx) -> Outcome {
    let (log, gate, queue) = (Arc::new(Mutex::new(Vec::new())), Semaphore::new(), cx.queue(0));
    let note = |entry| {
        let log = log.clone();
        move || {
            log.lock().expect("no call panics").push(entry);
            Ok(())
        }
    };
    queue.call(note(1)).send()?.wait()?;
    queue.call(note(3)).after(&gate.at(1)).send()?;
    let last = queue.call(note(4)).send()?;
    queue.call(note(2)).unordered().signal(&gate, 1).send()?;
    last.wait()?;
    assert_eq!(*log.lock().expect("no call panics"), [1, 2, 3, 4]);
    Ok(())
}

fn a_call_sees_the_work_before_it(cx: &Cx) -> Outcome {
    let (delay, buffer, queue) = (cx.kernel("delay")?, cx.device.upload(&[1u32, 2])?, cx.queue(0));
    let mut rec = cx.record();
    let words = rec.place(&buffer);
    rec.slow_copy(&delay, &words.word(0)?, &words.word(1)?)?;
    let copied = rec.build()?.on(&queue).send()?;
    let (sender, seen) = mpsc::channel();
    let report = move || {
        _ = sender.send((copied.query().is_ready(), buffer.download::<u32>()?));
        Ok(())
    };
    queue.call(report).send()?.wait()?;
    assert_eq!(seen.try_recv(), Ok((true, vec![1, 1])));
    Ok(())
}

fn a_call_may_signal_after_it_returns(cx: &Cx) -> Outcome {
    let (queue, buffer, signalled) = (cx.queue(0), cx.device.allocate(4)?, Semaphore::new());
    let (sender, completions) = mpsc::channel();
    queue.call_deferred(move |done| _ = sender.send(done)).signal(&signalled, 1).send()?;
    let behind = queue.fill(&buffer, 3u32).send()?;
    let completion = completions.recv().expect("the call runs");
    assert_pending(&behind);
    assert_eq!(signalled.value()?, 0);
    completion.finish(Ok(()));
    Timepoint::all([&signalled.at(1), &behind]).wait()?;
    assert_holds(&buffer, &[3u32]);
    Ok(())
}

fn a_call_may_signal_before_it_returns(cx: &Cx) -> Outcome {
    let (queue, buffer) = (cx.queue(0), cx.device.allocate(4)?);
    let (release, released) = mpsc::channel::<()>();
    let linger = move |done: hal_core::Completion| {
        done.finish(Ok(()));
        _ = released.recv();
    };
    queue.call_deferred(linger).send()?;
    queue.fill(&buffer, 3u32).send()?.wait()?;
    drop(release);
    assert_holds(&buffer, &[3u32]);
    Ok(())
}

fn a_call_that_goes_wrong_fails_every_signal(cx: &Cx) -> Outcome {
    let queue = cx.queue(0);
    // Unwinds like a panic, without printing one.
    let unwind = || std::panic::resume_unwind(Box::new(()));
    for (call, kind, part) in [
        (queue.call(|| Err(injected())), Aborted, "injected"),
        (queue.call(unwind), Aborted, "panicked"),
        (queue.call_deferred(drop), Cancelled, "dropped"),
    ] {
        let (first, second) = (Semaphore::new(), Semaphore::new());
        let done = call.signal(&first, 1).signal(&second, 2).send()?;
        for point in [done, first.at(1), second.at(2)] {
            assert_refused(point.wait(), kind, &[part]);
        }
    }
    Ok(queue.call(|| Ok(())).send()?.wait()?)
}

fn a_queued_upload_takes_its_turn(cx: &Cx) -> Outcome {
    let (mut bytes, queue) = (random_bytes(1000), cx.queue(0));
    let buffer = cx.device.allocate(1000)?;
    queue.fill(&buffer, 1u8).send()?;
    queue.upload(bytes.clone(), &buffer).send()?;
    queue.fill(&buffer.slice(..10)?, 2u8).send()?;
    bytes[..10].fill(2);
    assert_holds(&buffer, &bytes);
    Ok(())
}

/// A file of this process's own, deleted when this is dropped.
pub(super) struct TempFile(std::path::PathBuf);

impl TempFile {
    pub(super) fn new(bytes: &[u8]) -> std::io::Result<(Self, Arc<File>)> {
        let name = format!("hal-cts-{}-{:x}", std::process::id(), fastrand::u64(..));
        let path = std::env::temp_dir().join(name);
        let mut file = File::create_new(&path)?;
        std::io::Write::write_all(&mut file, bytes)?;
        Ok((Self(path), Arc::new(file)))
    }
}

impl Drop for TempFile {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.0);
    }
}

fn files_are_read_and_written_whole_and_in_part(cx: &Cx) -> Outcome {
    let large = (9 << 20) + 3;
    for (file_len, part) in [(100, 0..100), (100, 7..60), (100, 100..100), (large, 1..large)] {
        let (bytes, mut expected) = (random_bytes(file_len), random_bytes(file_len));
        let ((_input, source), (output, target)) =
            (TempFile::new(&bytes)?, TempFile::new(&expected)?);
        let first = cx.device.allocate(part.len() + 3)?.slice(3..)?;
        let (second, offset) = (cx.device.allocate(part.len())?, part.start as u64);
        let read = cx.queue(0).read_file(source, offset, &first).send()?;
        let copied = cx.queue(1).copy(&first, &second).after(&read).send()?;
        cx.queue(2).write_file(&second, target, offset).after(&copied).send()?.wait()?;
        assert_holds(&first, &bytes[part.clone()]);
        expected[part.clone()].copy_from_slice(&bytes[part]);
        assert_eq!(difference(&fs::read(&output.0)?, &expected), None);
    }
    Ok(())
}

fn a_file_that_is_short_or_read_only_fails_the_transfer(cx: &Cx) -> Outcome {
    let (bytes, buffer, queue) = (random_bytes(100), cx.device.allocate(64)?, cx.queue(0));
    let (path, file) = TempFile::new(&bytes)?;
    let short = queue.read_file(file.clone(), 50, &buffer).send()?;
    assert_refused(short.wait(), OutOfRange, &["64 bytes", "offset 50"]);
    assert_refused(buffer.download::<u8>(), OutOfRange, &["offset 50", "earlier work"]);
    queue.read_file(file, 36, &buffer).send()?.wait()?;
    let read_only = Arc::new(File::open(&path.0)?);
    assert_refused(queue.write_file(&buffer, read_only, 0).send()?.wait(), Io, &["64 bytes"]);
    assert_holds(&buffer, &bytes[36..]);
    Ok(())
}
