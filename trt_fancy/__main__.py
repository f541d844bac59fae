from trt_fancy.cli import main

main()
