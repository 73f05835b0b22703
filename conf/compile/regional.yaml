mode: regional
