# Attention trains as it would in FP8 with current scaling, except for its weight gradients.
attention:
  enabled: True
  layers:
    layer_name_regex_pattern: self_attn\.[qo]_proj
  transformer_engine:
    PerTensorScaling:
      enabled: True
      gemms: [fprop, dgrad, wgrad]
      tensors: [activation, weight, gradient]
    DisableFP8GEMM:
      enabled: True
      gemms: [wgrad]

# The second block's MLP tries MXFP8.
mlp:
  enabled: True
  layers:
    layer_numbers: [1]
    layer_types: [down_proj]
  transformer_engine:
    FakeQuant:
      enabled: True
      quant_format: MXFP8E4M3
      gemms_struct:
        - gemm: fprop
          tensors: [activation, weight]
        - gemm: dgrad
          tensors_struct:
            - tensor: gradient
              quant_format: MXFP8E5M2
