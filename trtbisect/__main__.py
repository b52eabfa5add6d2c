from trtbisect.cli import main

main()
