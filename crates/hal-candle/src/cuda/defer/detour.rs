//! Moving a thread's work from its own stream to the launcher's, and back.
//!
//! During a detour the thread's stream is being captured. So work that passes the stand-ins by does
//! not overtake what is deferred: it lands in the capture, and is launched in its place.

use cuda_hal::Context;
use cuda_hal::sys::CUstream;
use hal_core::{Result, ensure};

use super::capture::{self, Capture};
use super::driver::{self, Event, STREAM, Stream, call};

/// All of its methods need the context to be current.
pub(super) struct Detour {
    capture: Option<Capture>,
    /// Where the capture begins. The thread's stream only joins it, since no other thread can name
    /// that stream to end it.
    origin: Stream,
    joining: Event,
    /// It passes the order of work from stream to stream, and from one call to the next.
    order: Event,
    context: Context,
}

impl Detour {
    pub(super) fn new(context: &Context) -> Result<Self> {
        let detour = Self {
            capture: None,
            origin: driver::new_stream(context)?,
            joining: driver::new_event(context)?,
            order: driver::new_event(context)?,
            context: context.clone(),
        };
        detour.end_call().map(|()| detour)
    }

    /// Orders this thread's stream after the last call, which may have been another thread's.
    pub(super) fn begin_call(&self) -> Result<()> {
        // SAFETY: the event is ours.
        unsafe { call!(self.context, cuStreamWaitEvent(STREAM, self.order.raw, 0)) }
    }

    pub(super) fn end_call(&self) -> Result<()> {
        // SAFETY: the event is ours.
        unsafe { call!(self.context, cuEventRecord(self.order.raw, STREAM)) }
    }

    /// Blocks until the last call has ended on the GPU.
    pub(super) fn wait(&self) -> Result<()> {
        // SAFETY: the event is ours.
        unsafe { call!(self.context, cuEventSynchronize(self.order.raw)) }
    }

    pub(super) fn is_open(&self) -> bool {
        self.capture.is_some()
    }

    /// Makes `stream` follow this thread's. `None` if there can be no capture now.
    ///
    /// # Safety
    ///
    /// `stream` is live.
    pub(super) unsafe fn open(&mut self, stream: CUstream) -> Option<()> {
        let context = &self.context;
        // SAFETY: the caller vouches for `stream`, and the others are live.
        unsafe {
            driver::order(context, [STREAM, stream], &self.order).ok()?;
            let capture = Capture::begin(context, &self.origin)?;
            match driver::order(context, [self.origin.raw, STREAM], &self.joining) {
                Ok(()) => self.capture = Some(capture),
                Err(_) => _ = capture.end(context),
            }
        }
        self.is_open().then_some(())
    }

    /// Whether this thread's stream has been given work, or its capture has been broken.
    pub(super) fn has_caught(&self) -> bool {
        // SAFETY: the stream always exists.
        let status = || unsafe { capture::status(&self.context, STREAM) };
        self.is_open() && status().is_none_or(|(_, last_nodes)| last_nodes > 0)
    }

    /// Makes this thread's stream follow `stream`, and puts on it what was caught. It returns
    /// whether anything was. After an error that work is lost.
    ///
    /// # Safety
    ///
    /// `stream` is live, and has all the work that was deferred.
    pub(super) unsafe fn close(&mut self, stream: CUstream) -> Result<bool> {
        let (context, Some(capture)) = (&self.context, self.capture.take()) else {
            return Ok(false);
        };
        // SAFETY: the caller vouches for `stream`, and what was caught came after all that it has.
        unsafe {
            // If this fails, so does the capture's end.
            _ = driver::order(context, [STREAM, self.origin.raw], &self.joining);
            let caught = capture.end(context);
            driver::order(context, [stream, STREAM], &self.order)?;
            let caught = caught?;
            if caught.is_empty() {
                return Ok(false);
            }
            let is_stale = caught.copies_pageable_memory(context);
            ensure!(!is_stale, Unsupported, "a copy from or to pageable memory was captured");
            caught.launch(context).map(|()| true)
        }
    }

    /// Ends it from another thread, once all the work that was deferred has ended. It stays open if
    /// it has caught work, which only its own thread can put in order.
    pub(super) fn abandon(&mut self) -> Result<()> {
        let context = &self.context;
        let Some(capture) = self.capture.take_if(|it| it.is_empty(context)) else { return Ok(()) };
        ensure!(capture.end(context)?.is_empty(), Aborted, "work came as the capture was ended");
        Ok(())
    }
}
