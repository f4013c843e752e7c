//! Taking the closure's CUDA calls. Each method returns `None` if its call must run eagerly instead.

use std::ffi::{CStr, c_int};

use cuda_hal::sys::{CUmodule, CUstream};

use super::List;
use crate::cuda::defer::driver::{self, STREAM, call};
use crate::cuda::defer::functions::Launch;
use crate::cuda::defer::products::Product;
use crate::cuda::defer::threads;
use crate::cuda::defer::transfers::{Transfer, UPLOAD_LIMIT};
use crate::plan::Access::{self, Read, Write};
use crate::plan::{Code, Pool, Segment};

/// No memory has an address below this, so a smaller argument is a number.
const LOWEST_ADDRESS: u64 = 1 << 24;

impl List {
    /// Offers a call on `stream` to `take`, if it can be deferred now.
    pub(crate) fn offer(
        &mut self,
        stream: CUstream,
        take: impl FnOnce(&mut Self) -> Option<()>,
    ) -> Option<()> {
        let is_welcome = stream == STREAM
            && self.failure.is_none()
            && !threads::is_capturing_unwelcome()
            && driver::is_current(&self.context)
            && (self.detour.is_open() || !driver::is_capturing(&self.context));
        is_welcome.then(|| take(self))?
    }

    pub(crate) fn allocate(&mut self, len: usize) -> Option<u64> {
        let size = Pool::block_size(len)?;
        let stream = if self.detour.is_open() { self.launcher.stream() } else { STREAM };
        let allocate = || {
            let mut address = 0;
            // SAFETY: it only writes its result.
            unsafe { call!(self.context, cuMemAllocAsync(&mut address, size, stream)) }.ok()?;
            Some(address)
        };
        let Some(address) = self.pool.take(size, allocate) else {
            self.trim();
            return None;
        };
        self.segment.add_allocation(address..address + size as u64);
        self.untouched = Some((address, len));
        Some(address)
    }

    /// Takes the freeing of one of the pool's blocks.
    pub(crate) fn free_block(&mut self, address: u64) -> Option<()> {
        self.pool.free(address).map(|()| self.after_free())
    }

    /// Takes the freeing of any other allocation, if deferred work might use it.
    pub(crate) fn free_other(&mut self, address: u64) -> Option<()> {
        self.detour.is_open().then(|| {
            self.pool.free_other(address, driver::allocation_size(address));
            self.after_free();
        })
    }

    fn after_free(&mut self) {
        self.untouched = None;
        if self.pool.is_over_limit() {
            self.flush();
        }
    }

    /// # Safety
    ///
    /// As for `cuModuleGetFunction`.
    pub(crate) unsafe fn find_function(&mut self, module: CUmodule, name: &CStr) -> Option<usize> {
        // SAFETY: the caller's contract is the same.
        unsafe { self.functions.find(&self.context, module, name) }
    }

    /// # Safety
    ///
    /// As for `cuLaunchKernel`.
    pub(crate) unsafe fn launch(&mut self, launch: &Launch) -> Option<()> {
        self.begin_kernels()?;
        // SAFETY: the caller vouches for the kernel and its arguments.
        let function = unsafe {
            let function = self.functions.accept(&self.context, launch)?;
            let (block, shared_bytes) = (launch.block, launch.shared_bytes as u32);
            let code = Code { function: function.handle, block, shared_bytes, ..Code::default() };
            let args = self.segment.kernels.push(code, launch.grid, function.args_len);
            driver::pack(&function.params, launch.args, args);
            function
        };
        let index = self.segment.kernels.len() - 1;
        for &(offset, access) in &function.pointers {
            let word = self.segment.kernels.get(index).args[offset..].first_chunk();
            let word = word.map_or(0, |&bytes| u64::from_ne_bytes(bytes));
            if word >= LOWEST_ADDRESS {
                self.segment.add_access(index, access(word));
            }
        }
        if !function.is_known {
            self.segment.add_barrier(index);
        }
        self.end_kernels()
    }

    /// # Safety
    ///
    /// The product's arguments are valid.
    pub(crate) unsafe fn multiply(&mut self, product: &Product) -> Option<()> {
        self.begin_kernels()?;
        if self.segment.is_long_enough() {
            self.send();
        }
        let captures = &mut self.counters.products_captured;
        // SAFETY: the caller's contract is the same.
        let kernels = unsafe { self.products.get(&self.context, product, captures) }?;
        let [a, b, c] = product.matrices.map(|matrix| matrix.address);
        for kernel in kernels.iter() {
            let args = self.segment.kernels.push(*kernel.code, kernel.grid, kernel.args.len());
            args.copy_from_slice(kernel.args);
            self.add_accesses(&[Read(a), Read(b), Write(c), Write(Segment::WORKSPACE)]);
        }
        self.end_kernels()
    }

    /// Runs a product on this thread's stream now, and returns cuBLAS's status.
    ///
    /// # Safety
    ///
    /// The product's arguments are valid.
    pub(crate) unsafe fn multiply_eagerly(&mut self, product: &Product) -> Option<c_int> {
        self.flush();
        // Somebody else's graph could outlive our workspace.
        (driver::is_current(&self.context) && !driver::is_capturing(&self.context)).then_some(())?;
        // SAFETY: the caller vouches for the product, and the stream follows all deferred work.
        let status = unsafe { self.products.run(product) };
        status.inspect(|_| self.counters.count_eager("cublasGemmStridedBatchedEx"))
    }

    /// # Safety
    ///
    /// As for `cuMemcpyDtoDAsync`.
    pub(crate) unsafe fn copy(&mut self, target: u64, source: u64, len: usize) -> Option<()> {
        self.transfer(self.transfers.copy(target, source, len)?, &[Write(target), Read(source)])
    }

    /// # Safety
    ///
    /// As for `cuMemsetD8Async`.
    pub(crate) unsafe fn fill(&mut self, target: u64, byte: u8, len: usize) -> Option<()> {
        self.transfer(self.transfers.fill(target, byte, len)?, &[Write(target)])
    }

    fn transfer(&mut self, transfer: Transfer, accesses: &[Access]) -> Option<()> {
        self.begin_kernels()?;
        transfer.add_to(&mut self.segment.kernels);
        self.add_accesses(accesses);
        self.end_kernels()
    }

    /// Takes an upload that fills a small new tensor, as those of candle's strides do.
    ///
    /// # Safety
    ///
    /// As for `cuMemcpyHtoDAsync`.
    pub(crate) unsafe fn upload(
        &mut self,
        target: u64,
        source: *const u8,
        len: usize,
    ) -> Option<()> {
        let is_small_and_new = len <= UPLOAD_LIMIT && self.untouched == Some((target, len));
        // The stream may yet write pinned memory, so that is read in the stream's order.
        (is_small_and_new && driver::is_pageable(source as u64)).then_some(())?;
        self.begin_kernels()?;
        // SAFETY: the caller vouches for the source.
        let bytes = unsafe { std::slice::from_raw_parts(source, len) };
        let index = self.transfers.upload(&mut self.segment.kernels, target, bytes);
        self.segment.add_access(index, Write(target));
        self.untouched = None;
        if self.segment.is_full() {
            self.send();
        }
        Some(())
    }

    /// Makes sure that a detour is open, and that nothing has to come before the next kernel.
    fn begin_kernels(&mut self) -> Option<()> {
        if self.detour.has_caught() {
            self.flush();
        }
        // SAFETY: the launcher's stream is live.
        self.detour
            .is_open()
            .then_some(())
            .or_else(|| unsafe { self.detour.open(self.launcher.stream()) })
    }

    /// Adds them to the latest kernel.
    fn add_accesses(&mut self, accesses: &[Access]) {
        let index = self.segment.kernels.len() - 1;
        accesses.iter().for_each(|&access| self.segment.add_access(index, access));
    }

    fn end_kernels(&mut self) -> Option<()> {
        self.untouched = None;
        self.segment.end_call();
        if self.segment.is_full() {
            self.send();
        }
        Some(())
    }
}
