//! What the types allow, and the mistakes that they stop.
//!
//! `xtask/tests/misuse.rs` checks that each mistake gets the error that it names.
//!
//! Handles move freely between threads.
//! ```
//! use hal_core::*;
//! fn is_handle<T: Clone + Send + Sync + 'static>() {}
//! is_handle::<(Device, Queue, Buffer, Executable, Kernel, CommandBuffer, Channel)>();
//! is_handle::<(Semaphore, Timepoint, Error)>();
//! fn is_send<T: Send>() {}
//! is_send::<(Recorder, Wait<()>, Completion, Submission, Mapping<'_, u8>)>();
//! ```
//!
//! A submission borrows nothing, so it may outlive the expression that names its queue.
//! ```
//! fn start(device: &hal_core::Device) -> hal_core::Submission {
//!     device.queue(0).barrier()
//! }
//! ```
//!
//! Running a kernel needs `unsafe`.
//! ```compile_fail,E0133
//! fn misuse(rec: &mut hal_core::Recorder, kernel: &hal_core::Kernel) {
//!     let _ = rec.dispatch(kernel, [1; 3], &[]);
//! }
//! ```
//!
//! So does declaring one.
//! ```compile_fail,E0133
//! fn misuse(kernel: &hal_core::Kernel) {
//!     let _ = kernel.declare::<()>(|()| Ok([1; 3]));
//! }
//! ```
//!
//! A launch takes only arrays of the declared type,
//! ```compile_fail,E0277
//! use hal_core::*;
//! fn misuse(queue: &Queue, kernel: &TypedKernel<(In<f32>, u32)>, ids: &Array<u32>) {
//!     let _ = queue.launch(kernel, (ids, 4));
//! }
//! ```
//!
//! no bytes,
//! ```compile_fail,E0277
//! use hal_core::*;
//! fn misuse(queue: &Queue, kernel: &TypedKernel<(In<f32>,)>, bytes: &Buffer) {
//!     let _ = queue.launch(kernel, (bytes,));
//! }
//! ```
//!
//! no integer for a float,
//! ```compile_fail,E0277
//! use hal_core::*;
//! fn misuse(rec: &mut Recorder, kernel: &TypedKernel<(f32,)>, count: Variable<u32>) {
//!     let _ = rec.launch(kernel, (count,));
//! }
//! ```
//!
//! and one argument for each parameter.
//! ```compile_fail,E0277
//! use hal_core::*;
//! fn misuse(queue: &Queue, kernel: &TypedKernel<(f32, u32)>) {
//!     let _ = queue.launch(kernel, (1.0,));
//! }
//! ```
//!
//! An array is filled only with its own type.
//! ```compile_fail,E0308
//! fn misuse(queue: &hal_core::Queue, floats: &hal_core::Array<f32>) {
//!     let _ = queue.fill(floats, 1u32);
//! }
//! ```
//!
//! Loading code that runs on the host needs `unsafe` too.
//! ```compile_fail,E0133
//! fn misuse(device: &hal_core::Device) {
//!     let _ = device.load_trusted(&[]);
//! }
//! ```
//!
//! And so does wrapping foreign memory.
//! ```compile_fail,E0133
//! fn misuse(device: &hal_core::Device) {
//!     let _ = device.import_device(64, 64, ());
//! }
//! ```
//!
//! A host slice is no kernel argument.
//! ```compile_fail,E0277
//! fn misuse(host: &[f32]) {
//!     let _ = hal_core::args![host];
//! }
//! ```
//!
//! Bytes from a device cannot become a type that has invalid values.
//! ```compile_fail,E0277
//! fn misuse(buffer: &hal_core::Buffer) {
//!     let _ = buffer.download::<bool>();
//! }
//! ```
//!
//! A mapping cannot outlive its buffer.
//! ```compile_fail,E0505
//! fn misuse(buffer: hal_core::Buffer) {
//!     let mapping = buffer.map::<u8>();
//!     drop(buffer);
//!     drop(mapping);
//! }
//! ```
//!
//! A slice cannot outlive its mapping, after which the device may write to it.
//! ```compile_fail,E0505
//! fn misuse(mapping: hal_core::Mapping<'_, u8>) -> u8 {
//!     let bytes: &[u8] = &mapping;
//!     drop(mapping);
//!     bytes[0]
//! }
//! ```
//!
//! Nothing is recorded after `finish`.
//! ```compile_fail,E0382
//! fn misuse(mut rec: hal_core::Recorder) {
//!     let _ = rec.finish();
//!     rec.barrier();
//! }
//! ```
//!
//! Work that runs later cannot borrow from its caller.
//! ```compile_fail,E0521
//! fn misuse(queue: &hal_core::Queue, bytes: &[u8], buffer: &hal_core::Buffer) {
//!     let _ = queue.upload(bytes, buffer).send();
//! }
//! ```
//!
//! A host call ends once.
//! ```compile_fail,E0382
//! fn misuse(completion: hal_core::Completion) {
//!     completion.finish(Ok(()));
//!     completion.finish(Ok(()));
//! }
//! ```
//!
//! A submission that is never sent draws a warning.
//! ```
//! #![deny(unfulfilled_lint_expectations)]
//! #[expect(unused_must_use)]
//! fn misuse(queue: &hal_core::Queue) {
//!     queue.barrier();
//! }
//! ```
