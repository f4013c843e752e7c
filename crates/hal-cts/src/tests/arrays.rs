//! Typed arrays, wherever a buffer goes.

use hal_core::ErrorKind::{InvalidArgument, OutOfRange};
use hal_core::args;

use crate::context::{Cx, Outcome, assert_refused};

tests! {
    once: [
        arrays_are_sliced_filled_and_copied_by_element,
        array_slots_and_scratch_count_elements,
        an_array_of_another_type_is_refused,
    ],
    each_style: [],
}

fn arrays_are_sliced_filled_and_copied_by_element(cx: &Cx) -> Outcome {
    let queue = cx.queue(0);
    let (x, y) = (cx.device.array(&[1.0f32, 2.0, 3.0, 4.0, 5.0])?, cx.device.zeros::<f32>(5)?);
    queue.fill(&x.slice(1..2)?, 0.5).send()?;
    queue.update(&x.slice(3..)?, &[8.0, 9.0]).send()?;
    queue.copy(&x.slice(1..)?, &y.slice(..4)?).send()?;
    assert_eq!(queue.download(&y).send()?.wait()?, [0.5, 3.0, 8.0, 9.0, 0.0]);
    assert_eq!((y.len(), y.buffer().len()), (5, 20));

    let triples = cx.device.array(&[[1u16, 2, 3], [4, 5, 6]])?;
    triples.slice(..1)?.upload(&[[7, 8, 9]])?;
    assert_eq!(triples.buffer().typed::<u16>()?.download()?, [7, 8, 9, 4, 5, 6]);

    assert_refused(x.slice(..6), OutOfRange, &["elements 0..6", "5 elements"]);
    assert_refused(x.slice(..usize::MAX / 2), OutOfRange, &["elements"]);
    assert_refused(x.buffer().typed::<u64>(), InvalidArgument, &["20 bytes", "u64"]);
    assert_refused(x.buffer().slice(2..6)?.typed::<f32>(), InvalidArgument, &["aligned"]);
    assert_refused(x.buffer().typed::<()>(), InvalidArgument, &["0 bytes"]);
    Ok(())
}

fn array_slots_and_scratch_count_elements(cx: &Cx) -> Outcome {
    let mut rec = cx.device.record_reusable();
    let (floats, bytes) = (rec.array_slot::<f64>(3), rec.array_slot::<u8>(2));
    let spare = rec.array_scratch::<f64>(1);
    rec.copy(floats.slice(..1)?, spare)?;
    rec.copy(spare, floats.slice(2..)?)?;
    rec.fill(bytes, 7)?;
    let commands = rec.finish()?;
    let (x, y) = (cx.device.array(&[1.5f64, 2.5, 3.5])?, cx.device.zeros::<u8>(3)?);
    cx.queue(0).submit(&commands).bind([&x]).bind([&y]).send()?;
    assert_eq!((x.download()?, y.download()?), (vec![1.5, 2.5, 1.5], vec![7, 7, 0]));
    let short = cx.queue(0).submit(&commands).bind([&x.slice(1..)?]).bind([&y]).send();
    assert_refused(short, OutOfRange, &["slot 0"]);
    Ok(())
}

fn an_array_of_another_type_is_refused(cx: &Cx) -> Outcome {
    let (floats, ids) = (cx.device.array(&[1.0f32])?, cx.device.array(&[2u32])?);
    let both = ["`f32` is wanted", "`u32` was given"];
    assert_refused(cx.queue(0).copy(&ids, &floats).send(), InvalidArgument, &both);
    assert_refused(cx.queue(0).copy_between_devices(&ids, &floats).send(), InvalidArgument, &both);

    let mut rec = cx.device.record();
    let slot = rec.array_slot::<f32>(1);
    rec.fill(slot, 0.0)?;
    let clear = rec.finish()?;
    assert_refused(cx.queue(0).submit(&clear).bind([&ids]).send(), InvalidArgument, &both);
    assert_refused(cx.device.record().run_with(&clear, args![ids]), InvalidArgument, &both);
    assert_eq!(ids.download()?, [2]);
    cx.queue(0).submit(&clear).bind([ids.buffer()]).send()?;
    assert_eq!(ids.download()?, [0]);
    Ok(())
}
