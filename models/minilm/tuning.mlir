// Tile sizes for MiniLM's matrix products, at 128 tokens to a sentence: the fastest of those tried on
// an H200. Each matcher knows a product by its operands. Other shapes keep the compiler's choice.

!op = !transform.any_op
!value = !transform.any_value
!config = !transform.any_param
#mma = #iree_gpu.mma_layout<NV_MMA_SYNC_F32_16x8x16_F16>
#options = #iree_gpu.pipeline_options<no_reduce_shared_memory_bank_conflicts = false>

module attributes {transform.with_named_sequence} {
  transform.named_sequence @operands(%op: !op {transform.readonly}) -> (!value, !value) {
    transform.match.operation_name %op ["linalg.generic"] : !op
    %left = transform.get_operand %op[0] : (!op) -> !value
    %right = transform.get_operand %op[1] : (!op) -> !value
    transform.yield %left, %right : !value, !value
  }

  // One sentence. With 128 workgroups, nearly every multiprocessor of an H100 has one; and each
  // step along the sum waits for memory, so there are few.
  transform.named_sequence @expand(%op: !op {transform.readonly}) -> (!op, !config) {
    %left, %right = transform.include @operands failures(propagate) (%op) : (!op) -> (!value, !value)
    transform.iree.match.cast_compatible_type %left = tensor<128x384xf16> : !value
    transform.iree.match.cast_compatible_type %right = tensor<1536x384xf16> : !value
    %config = transform.param.constant #iree_codegen.compilation_info<
        lowering_config = #iree_gpu.lowering_config<{mma_kind = #mma, promote_operands = [0, 1], convert_acc_gemm,
            reduction = [0, 0, 24], subgroup = [1, 2, 0], workgroup = [32, 48, 0]}>,
        translation_info = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<TileAndFuse>
            workgroup_size = [192, 1, 1] subgroup_size = 32, {gpu_pipeline_options = #options}>> -> !config
    transform.yield %op, %config : !op, !config
  }

  transform.named_sequence @contract(%op: !op {transform.readonly}) -> (!op, !config) {
    %left, %right = transform.include @operands failures(propagate) (%op) : (!op) -> (!value, !value)
    transform.iree.match.cast_compatible_type %left = tensor<128x1536xf16> : !value
    transform.iree.match.cast_compatible_type %right = tensor<384x1536xf16> : !value
    %config = transform.param.constant #iree_codegen.compilation_info<
        lowering_config = #iree_gpu.lowering_config<{mma_kind = #mma, promote_operands = [0, 1], convert_acc_gemm,
            reduction = [0, 0, 48], subgroup = [1, 1, 0], workgroup = [16, 24, 0]}>,
        translation_info = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<TileAndFuse>
            workgroup_size = [96, 1, 1] subgroup_size = 32, {gpu_pipeline_options = #options}>> -> !config
    transform.yield %op, %config : !op, !config
  }

  // 32 sentences. Larger tiles read each matrix fewer times.
  transform.named_sequence @batch_linear(%op: !op {transform.readonly}) -> (!op, !config) {
    %left, %right = transform.include @operands failures(propagate) (%op) : (!op) -> (!value, !value)
    transform.iree.match.cast_compatible_type %left = tensor<4096x?xf16> : !value
    transform.iree.match.cast_compatible_type %right = tensor<?x?xf16> : !value
    %config = transform.param.constant #iree_codegen.compilation_info<
        lowering_config = #iree_gpu.lowering_config<{mma_kind = #mma, promote_operands = [0, 1], convert_acc_gemm,
            reduction = [0, 0, 4], subgroup = [2, 4, 0], workgroup = [64, 64, 0]}>,
        translation_info = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<TileAndFuse>
            workgroup_size = [128, 1, 1] subgroup_size = 32, {gpu_pipeline_options = #options}>> -> !config
    transform.yield %op, %config : !op, !config
  }

  transform.named_sequence @batch_projections(%op: !op {transform.readonly}) -> (!op, !config) {
    %left, %right = transform.include @operands failures(propagate) (%op) : (!op) -> (!value, !value)
    transform.iree.match.cast_compatible_type %left = tensor<32x128x384xf16> : !value
    transform.iree.match.cast_compatible_type %right = tensor<12x32x384xf16> : !value
    %config = transform.param.constant #iree_codegen.compilation_info<
        lowering_config = #iree_gpu.lowering_config<{mma_kind = #mma, promote_operands = [0, 1, 2, 3],
            reduction = [0, 0, 0, 0, 64], workgroup = [1, 1, 128, 32, 0],
            subgroup_basis = [[1, 1, 4, 1, 1], [0, 1, 2, 3, 4]]}>,
        translation_info = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<VectorDistribute>
            workgroup_size = [128, 1, 1] subgroup_size = 32, {gpu_pipeline_options = #options}>> -> !config
    transform.yield %op, %config : !op, !config
  }

  transform.named_sequence @batch_scores(%op: !op {transform.readonly}) -> (!op, !config) {
    %left, %right = transform.include @operands failures(propagate) (%op) : (!op) -> (!value, !value)
    transform.iree.match.cast_compatible_type %left = tensor<384x128x32xf16> : !value
    transform.iree.match.cast_compatible_type %right = tensor<384x32x128xf16> : !value
    %config = transform.param.constant #iree_codegen.compilation_info<
        lowering_config = #iree_gpu.lowering_config<{mma_kind = #mma, promote_operands = [0, 1], convert_acc_gemm,
            reduction = [0, 0, 0, 2], subgroup = [0, 2, 4, 0], workgroup = [1, 128, 64, 0]}>,
        translation_info = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<TileAndFuse>
            workgroup_size = [256, 1, 1] subgroup_size = 32, {gpu_pipeline_options = #options}>> -> !config
    transform.yield %op, %config : !op, !config
  }

  transform.named_sequence @batch_values(%op: !op {transform.readonly}) -> (!op, !config) {
    %left, %right = transform.include @operands failures(propagate) (%op) : (!op) -> (!value, !value)
    transform.iree.match.cast_compatible_type %left = tensor<32x12x128x128xf16> : !value
    transform.iree.match.cast_compatible_type %right = tensor<32x12x128x32xf16> : !value
    %config = transform.param.constant #iree_codegen.compilation_info<
        lowering_config = #iree_gpu.lowering_config<{mma_kind = #mma, promote_operands = [0, 1], convert_acc_gemm,
            reduction = [0, 0, 0, 0, 8], subgroup = [0, 2, 0, 4, 0], workgroup = [1, 128, 1, 32, 0]}>,
        translation_info = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<TileAndFuse>
            workgroup_size = [128, 1, 1] subgroup_size = 32, {gpu_pipeline_options = #options}>> -> !config
    transform.yield %op, %config : !op, !config
  }

  transform.named_sequence @apply(%op: !op {transform.readonly}, %config: !config {transform.readonly}) {
    transform.annotate %op "compilation_info" = %config : !op, !config
    transform.yield
  }

  transform.named_sequence @__kernel_config(%function: !op {transform.consumed}) -> !op {
    %tuned = transform.foreach_match in %function
        @expand -> @apply,
        @contract -> @apply,
        @batch_linear -> @apply,
        @batch_projections -> @apply,
        @batch_scores -> @apply,
        @batch_values -> @apply : (!op) -> !op
    transform.yield %tuned : !op
  }
}
