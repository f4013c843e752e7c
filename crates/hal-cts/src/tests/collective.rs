//! The [collective checks](crate::collectives), with ranks as threads.

use crate::collectives::{Part, check};
use crate::context::{Cx, Outcome, Stop, in_parallel};

tests! {
    once: [kinds, replay, reductions, fp8_reductions, ring, split, refusals, two_queues],
    each_style: [],
}

fn on_every_rank(cx: &Cx, part: Part) -> Outcome {
    let missing = || Stop::Skipped("the backend supplies no channel between threads".into());
    let connect = cx.suite.channels.as_ref().ok_or_else(missing)?;
    for count in 1..=4 {
        let open = |_| cx.reopen("queues=2").map(|cx| cx.device);
        let channels = connect(&(0..count).map(open).collect::<Result<Vec<_>, _>>()?)?;
        assert_eq!(channels.len(), count);
        in_parallel(count, |rank| {
            let channel = &channels[rank];
            assert_eq!((channel.rank(), channel.count()), (rank as u32, count as u32));
            // Said at once, since the other ranks may now wait for this one for ever.
            check(channel, part).inspect_err(|error| eprintln!("{error}"))
        })?;
    }
    Ok(())
}

fn kinds(cx: &Cx) -> Outcome {
    on_every_rank(cx, Part::Kinds)
}

fn replay(cx: &Cx) -> Outcome {
    on_every_rank(cx, Part::Replay)
}

fn reductions(cx: &Cx) -> Outcome {
    on_every_rank(cx, Part::Reductions)
}

fn fp8_reductions(cx: &Cx) -> Outcome {
    on_every_rank(cx, Part::Fp8Reductions)
}

fn ring(cx: &Cx) -> Outcome {
    on_every_rank(cx, Part::Ring)
}

fn split(cx: &Cx) -> Outcome {
    on_every_rank(cx, Part::Split)
}

fn refusals(cx: &Cx) -> Outcome {
    on_every_rank(cx, Part::Refusals)
}

fn two_queues(cx: &Cx) -> Outcome {
    on_every_rank(cx, Part::TwoQueues)
}
