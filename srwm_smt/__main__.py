from srwm_smt.cli import main

main()
