if(TARGET lockstep_cuda)
  lockstep_test(cuda lockstep_cuda CUDA::cudart CUDA::cublas lockstep_deps::cudnn)
endif()
