//! NVFP4 tiles that Blackwell's tensor cores multiply as they are, and the tensor memory of sm_100a.
